"""Records a program, and reads the record: its sessions, its calls, and the mistakes in them."""
