"""What each known agent needs inside: its profile, its way to the model, its private home and its login."""
