"""Tables, figures and summaries built from the stored results of runs."""
