"""What `yolomods check` finds in a data set, as numbers and as pictures."""
