"""Methods that recognize concepts by meta-features (the survey, section 3.5)."""
