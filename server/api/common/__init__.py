"""Request fields and serialization that several APIs share."""
