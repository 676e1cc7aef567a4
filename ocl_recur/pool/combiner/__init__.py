"""Online combination of the concepts' and the experts' outputs into one prediction per row."""
