"""One job, one profile: joins the profiles of its nodes."""
