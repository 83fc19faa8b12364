"""Speed, as ratios beside a peer in one run. Start it with `make bench`."""
