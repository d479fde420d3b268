"""Standard errors of fitted weights."""
