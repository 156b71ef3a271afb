"""One host's part in a stream: it joins the schedule, the windows and the other hosts. It needs no JAX."""
