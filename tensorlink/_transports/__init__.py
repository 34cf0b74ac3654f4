"""The ways for frames to travel between two clients, behind `base.Link`."""
