"""report.html: a single file that makes no network requests."""
