"""`megarl report`: one page, which needs no other file, for one run or several."""
