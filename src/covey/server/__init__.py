"""`covey serve`: keeps users and runs, gives each run a process, and divides the workers among them."""
