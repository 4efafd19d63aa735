# Writes comparisons.csv and r_comparisons.json. Run in this directory: Rscript r_comparisons.R
library(emmeans); library(sandwich); library(jsonlite)
set.seed(17)
n <- 240
d <- data.frame(f = sample(c("a", "b", "c", "d"), n, TRUE), g = sample(c("u", "v", "w"), n, TRUE),
                z = rbinom(n, 1, 0.5), x = round(runif(n, 0.5, 3), 2), t = round(runif(n, 1, 4), 1))
d$y <- rnbinom(n, size = 6, mu = with(d, t * exp(0.15 * match(f, letters) + 0.3 * z * (g == "v") + 0.2 * x)))
write.csv(d, "comparisons.csv", row.names = FALSE, quote = FALSE)
fit_model <- function(formula, ...) glm(update(formula, . ~ . + offset(log(t))), data = d, ...,
                                        control = list(epsilon = 1e-13))

compare_pairs <- function(model, specification, method, adjust, ...) {
  grid <- emmeans(model, specification, ...)
  table <- summary(contrast(grid, method), type = "response", infer = TRUE, adjust = adjust)
  names(table) <- sub("asymp.LCL|lower.CL", "lower", sub("asymp.UCL|upper.CL", "upper", names(table)))
  list(estimate = table$ratio, lower = table$lower, upper = table$upper, p = table$p.value,
       contrast = as.character(table$contrast))
}
additive <- fit_model(y ~ f + g + x, family = poisson)
quasi <- fit_model(y ~ f + g + x, family = quasipoisson)
crossed <- fit_model(y ~ f * g + x, family = poisson)
robust <- vcovHC(additive, "HC0")
trend <- summary(contrast(emmeans(additive, "f", vcov. = robust), "poly"))
interaction <- joint_tests(crossed, vcov. = vcovHC(crossed, "HC0"))

# Type II tests of a linear model are those of adding each term last, to the terms that do not contain it.
full <- lm(y ~ f * g + x, d)
compute_f <- function(without, with) anova(lm(without, d), lm(with, d), full)$F[2]

writeLines(toJSON(list(
  holm = compare_pairs(additive, "f", "revpairwise", "holm", vcov. = robust),
  tukey = compare_pairs(additive, "f", "revpairwise", "tukey", vcov. = robust),
  tukey_quasi = compare_pairs(quasi, "f", "revpairwise", "tukey", df = quasi$df.residual),
  subgroups = compare_pairs(crossed, ~ f | g, "trt.vs.ctrl", "none", vcov. = vcovHC(crossed, "HC0")),
  interaction_p = interaction$p.value[interaction$`model term` == "f:g"],
  trend_p = trend$p.value[1],
  type_2 = c(compute_f(y ~ g + x, y ~ f + g + x), compute_f(y ~ f + x, y ~ f + g + x),
             anova(lm(y ~ f * g, d), full)$F[2], anova(lm(y ~ f + g + x, d), full)$F[2])
), digits = 12, auto_unbox = TRUE), "r_comparisons.json")
