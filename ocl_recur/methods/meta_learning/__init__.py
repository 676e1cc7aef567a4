"""Methods that select a stored model after a drift (the survey, section 3.2)."""
