"""The coordinator: the process of a run, whose one loop joins the scheduler, the backend, the store and a listener."""
