"""Methods that recognize concepts by clustering (the survey, section 3.3)."""
