"""What `calibrate` and `eval` show."""
