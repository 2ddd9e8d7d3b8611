"""Reports: verdicts as text, JSON, HTML and reproductions."""
