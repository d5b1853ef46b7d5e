"""Which texts a model wrote, and which a person wrote or checked."""
