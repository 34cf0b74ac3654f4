"""What a stage says to its neighbours, and how it hears that one has failed."""
