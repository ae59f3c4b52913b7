"""What crosses a process boundary. Imports none of Baton's other packages."""
