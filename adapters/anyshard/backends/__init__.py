"""The libraries that gather and reduce. Only this package knows which one runs."""
