// Numbers and times as people read them. Times are seconds since 1970, shown in the reader's zone.

export const count = (number) => number.toLocaleString("en");

export function percent(share) {
  if (share == null) return "–";
  const value = share * 100;
  return `${value >= 9.95 ? Math.round(value) : Number(value.toPrecision(2))}%`;
}

export function span(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 90) return `${whole} s`;
  if (whole < 5400) return `${Math.round(whole / 60)} min`;
  if (whole < 172800) return `${Math.round(whole / 3600)} h`;
  return `${Math.round(whole / 86400)} days`;
}

const local = (time, options) =>
  new Date(time * 1000).toLocaleString("en", { hourCycle: "h23", ...options });

export const day = (time) => local(time, { month: "short", day: "numeric" });
export const minute = (time) => local(time, { hour: "2-digit", minute: "2-digit" });
export const second = (time) => local(time, { hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const dayAndMinute = (time) => `${day(time)}, ${minute(time)}`;
export const moment = (time, withSeconds = true) => {
  const clock = withSeconds ? second(time) : minute(time);
  return day(time) === day(Date.now() / 1000) ? clock : `${day(time)}, ${clock}`;
};
export const fullTime = (time) => local(time, { dateStyle: "medium", timeStyle: "long" });

export const words = (code) => String(code ?? "").replaceAll("_", " ");
