"""What the store cannot see by itself: restores, a second store, late requests and clocks."""
