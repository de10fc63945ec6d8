"""Whether a run may start, and under which policy: users, requirements, quotas, task locks and lockdown."""
