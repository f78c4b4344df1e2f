"""The pages. They show state and call actions; they change nothing themselves."""
