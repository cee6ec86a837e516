"""The web server: the Gradio page, the routes beside it, and the guard in front of both."""
