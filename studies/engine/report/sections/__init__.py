"""The sections that every search's report has."""
