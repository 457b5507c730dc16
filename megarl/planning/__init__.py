"""`megarl plan`: what a run would need, with no GPU and no weights."""
