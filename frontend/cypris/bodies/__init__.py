"""From a client's JSON to the internal request, as far as all dialects share the way. None of it needs HTTP."""
