"""`data.augment`: random changes to each training batch."""
