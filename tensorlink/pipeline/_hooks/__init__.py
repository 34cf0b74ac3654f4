"""What a step does apart from its passes."""
