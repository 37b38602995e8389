"""`Policy`, the template that makes its classes, and the parts that do its work."""
