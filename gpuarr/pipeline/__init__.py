"""The stages of saving and loading, and the threads that run them."""
