"""`Policy`, the template that makes its subclasses, and how they are compiled and exported."""
