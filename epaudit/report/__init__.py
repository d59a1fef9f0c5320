"""Terminal text, Markdown, HTML, JUnit and the bundle, all made from records alone."""
