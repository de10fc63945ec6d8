"""The one `evaluate`, through which every change passes on its way into the repository."""
