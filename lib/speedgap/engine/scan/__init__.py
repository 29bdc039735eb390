"""`scan`: a recurrent cell over a sequence, compiled one step at a time and repeated natively."""
