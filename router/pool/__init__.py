"""One model's actors as the router sees them, and the requests in flight on them."""
