"""A Prefect task for each of the library's steps. They add retries and the graph, and pass only handles."""
