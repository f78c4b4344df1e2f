// Runs before the first paint. The theme's key and attribute are the Django admin's, so the two agree.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "auto";

const timeZone = encodeURIComponent(Intl.DateTimeFormat().resolvedOptions().timeZone);
document.cookie = `muster_time_zone=${timeZone}; path=/; max-age=31536000; samesite=lax`;
