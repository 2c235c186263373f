"""From steps to launches: what is fused, and which kernel runs on which rows."""
