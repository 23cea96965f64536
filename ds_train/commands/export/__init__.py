"""`ds-train export`: trained weights, in the layouts that other tools load."""
