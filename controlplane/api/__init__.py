"""The REST API. Views read rows and call actions; they change nothing themselves."""
