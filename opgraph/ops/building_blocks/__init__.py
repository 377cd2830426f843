"""Small pieces of graph that the gradient rules and expansions of several operators share."""
