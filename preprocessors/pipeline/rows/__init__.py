"""A batch's rows: reading samples, grouping those that are alike, and handing them to user code."""
