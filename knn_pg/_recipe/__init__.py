"""What defines a model: its recipe, and the options that it can hold."""
