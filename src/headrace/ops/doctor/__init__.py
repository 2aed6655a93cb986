"""`doctor`, which checks an environment and changes nothing, and `acls`, which lists a role's rights."""
