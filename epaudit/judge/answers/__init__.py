"""What a difference in the outputs means for the model's task, in one plain line."""
