"""`fastcrop tune`: timing each launcher's candidates on the user's GPU."""
