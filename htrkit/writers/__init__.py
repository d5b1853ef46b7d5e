"""Writers for the output formats of `htrkit transcribe`."""
