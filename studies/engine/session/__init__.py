"""An open study, and its progress as the user sees it."""
