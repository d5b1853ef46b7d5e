"""Read-only accessors for the XML page formats, shared by the readers and the writers."""
