"""`accelerate`: capture a step, compile it, check it against eager, and keep whichever is faster."""
